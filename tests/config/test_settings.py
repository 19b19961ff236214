import copy
import dataclasses
import json
from importlib.resources import files

import pytest
from hydra.utils import instantiate
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

import dszero
from dszero.callbacks import GradientMonitor
from dszero.config.document import read_document
from dszero.config.keys import KEYS, Key
from dszero.config.resolve import Facts, conflicts, resolve
from dszero.config.settings import parse_settings
from dszero.config.validate import entries
from dszero.recipes import GPT, TextData
from dszero.utils import versions


def problems(**arguments):
    with pytest.raises(dszero.ConfigError) as raised:
        dszero.DSZeroStrategy(**arguments)
    return raised.value.problems


def test_every_problem_is_listed_with_its_key_and_its_fix():
    config = {
        "zero_optimization": {"overlap_com": True, "stage3_max_live_parameters": 5, "reduce_bucket_size": -1},
        "gradient_cliping": 1,
        "fp16": {"loss_scale": "auto"},
        "overlap_comm": True,
        "tensorboard": {"enabled": True},
    }
    assert problems(checkpoint={"fromat": "full"}, gather_gradient=True, timeout=-1, deepspeed=config) == (
        "timeout: -1 is not valid. Set it to a timedelta or a number of seconds above 0.",
        "gather_gradient: unknown setting. Did you mean gather_gradients?",
        "checkpoint.fromat: unknown setting. Did you mean checkpoint.format?",
        "deepspeed.zero_optimization.overlap_com: unknown setting. "
        "Did you mean deepspeed.zero_optimization.overlap_comm?",
        "deepspeed.zero_optimization.stage3_max_live_parameters: stage 2 would ignore it. Remove it, or use stage 3.",
        "deepspeed.zero_optimization.reduce_bucket_size: -1 is not valid. Set it to a whole number from 1.",
        "deepspeed.gradient_cliping: unknown setting. Did you mean deepspeed.gradient_clipping?",
        'deepspeed.fp16.loss_scale: "auto" has no source here. Set it to a number from 0, or remove it.',
        "deepspeed.overlap_comm: unknown setting. Did you mean deepspeed.zero_optimization.overlap_comm?",
        "deepspeed.tensorboard: metrics go through Lightning: use Trainer(logger=...). Remove it.",
    )


@pytest.mark.parametrize("stage", [4, -1, True, "2", 2.0])
def test_a_stage_out_of_range(stage):
    assert problems(stage=stage)[0].startswith(f"stage: {stage!r} is not valid")


def test_the_stage_comes_from_the_file_unless_they_differ():
    config = {"zero_optimization": {"stage": 3}}
    assert dszero.DSZeroStrategy(deepspeed=config).settings.stage == 3
    assert "stage=1 conflicts with deepspeed.zero_optimization.stage" in problems(stage=1, deepspeed=config)[0]


def test_the_dataclasses_are_hydra_configs_and_match_the_preset():
    structured = OmegaConf.structured(dszero.StrategyConfig)
    assert structured == OmegaConf.load(files("dszero_configs") / "strategy/dszero.yaml")
    overrides = ["stage=3", "checkpoint.format=sharded", "deepspeed={steps_per_print: '${stage}'}"]
    settings = instantiate(OmegaConf.merge(structured, OmegaConf.from_dotlist(overrides))).settings
    assert (settings.stage, settings.checkpoint.format, settings.deepspeed.values) == (
        3,
        "sharded",
        {"steps_per_print": 3},
    )


AS_PEOPLE_SAVE_IT = """\ufeff{
  // A comment, with "quotes": and a colon.
  "zero_optimization": { /* another */
    "reduce_bucket_size": 5e8,  # a third kind
    "allgather_bucket_size": "auto",
  },
  "optimizer": {"type": "${oc.env:HOME} http://x"},
  "steps_per_prnit": 10
}
""".replace("\n", "\r\n")


def test_a_file_as_people_save_it(tmp_path):
    path = tmp_path / "ds_config.json"
    path.write_bytes(AS_PEOPLE_SAVE_IT.encode())
    assert read_document(path).values == {
        "zero_optimization": {"reduce_bucket_size": 500_000_000, "allgather_bucket_size": "auto"},
        "optimizer": {"type": "${oc.env:HOME} http://x"},
        "steps_per_prnit": 10,
    }
    assert problems(deepspeed=str(path))[0].startswith(f"deepspeed.steps_per_prnit ({path}, line 8): unknown")


BAD_FILES = {
    "cannot read the file": None,
    "line 3: not valid JSON": b'{\n"a": 1,\n"b": [}\n',
    "line 2: the text is not UTF-8": b'{\n"\xff": 1}',
    "set twice, on lines 1 and 2": b'{"a": 1,\n"a": 2}',
    "one JSON object": b"",
    "limit of 1 MiB": b" " * 2**20 + b"{}",
    "limit of 32": b'{"a":' * 33 + b"1" + b"}" * 33,
    "deeper than": b"[" * 100_000,
}


@pytest.mark.parametrize("phrase", BAD_FILES)
def test_a_bad_file(phrase, tmp_path):
    if BAD_FILES[phrase] is not None:
        (tmp_path / "ds.json").write_bytes(BAD_FILES[phrase])
    (problem,) = problems(deepspeed=tmp_path / "ds.json")
    assert phrase in problem and "ds.json" in problem


def test_auto_values_come_from_the_run():
    keys = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"]
    config = {**dict.fromkeys(keys, "auto"), "bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}
    settings = parse_settings({"deepspeed": {**config, "zero_optimization": {"reduce_bucket_size": "auto"}}})
    facts = Facts(
        ranks=3, batch_size=5, accumulation=2, precision="bf16-true", dtype="bf16", parameters=2**27, clip_value=1
    )
    resolved = resolve(settings, facts)
    assert list(conflicts(settings, facts)) == []
    assert [resolved[key] for key in keys] == [30, 5, 2, 0]
    assert (resolved["bf16"]["enabled"], resolved["fp16"]["enabled"]) == (True, False)
    assert resolved["zero_optimization"]["reduce_bucket_size"] == 2**22


@pytest.mark.parametrize(
    ("parameters", "stage", "elements"),
    [(1000, 2, 2**16), (2**23, 2, 2**20), (2**23, 3, 2**18), (2**25, 2, 2**21), (2**40, 2, 2**26)],
)
def test_buckets_follow_the_model(parameters, stage, elements):
    resolved = resolve(parse_settings({"stage": stage}), Facts(ranks=2, parameters=parameters))
    assert resolved["zero_optimization"]["reduce_bucket_size"] == elements


@pytest.mark.parametrize(("section", "precision"), [("bf16", "bf16-true"), ("fp16", "16-true")])
def test_a_half_precision_section_means_true_half_precision(section, precision):
    settings = parse_settings({"deepspeed": {section: {"enabled": True}}})
    assert list(conflicts(settings, Facts(precision=precision))) == []
    assert f"Set Trainer(precision={precision!r})" in next(conflicts(settings, Facts(precision="bf16-mixed")))


VALUES = st.sampled_from([True, False, None, "auto", "fp32", 0, 1, 2, 3, 5e8, 0.5, -1, float("nan"), [], ["a"], {}])


def documents(rules=KEYS):
    def entry(key):
        return st.tuples(st.just(key), documents(rules[key]) | VALUES if isinstance(rules.get(key), dict) else VALUES)

    usable = [key for key, rule in rules.items() if isinstance(rule, Key | dict)]
    return st.lists((st.sampled_from(usable) | st.sampled_from([*rules, "typo"])).flatmap(entry), max_size=2).map(dict)


@given(documents(), st.sampled_from([None, 0, 1, 2, 3]), st.booleans())
def test_any_config_is_refused_or_reaches_the_engine_and_is_never_changed(config, stage, wrapped):
    source = OmegaConf.create(config) if wrapped else copy.deepcopy(config)
    try:
        settings = parse_settings({"stage": stage, "deepspeed": source})
    except dszero.ConfigError as error:
        assert all(problem.startswith(("deepspeed.", "stage")) for problem in error.problems)
    else:
        resolved = resolve(settings, Facts())
        assert '"auto"' not in json.dumps(resolved)
        for path, value, rule in entries(config):
            if path.startswith("zero_optimization.stage3") and isinstance(rule, Key) and value != "auto":
                assert dataclasses.replace(settings.deepspeed, values=resolved).get(path) == value
    assert repr(OmegaConf.to_container(source) if wrapped else source) == repr(config)


@given(st.text('{}[]":,/*#\n\\ a1e.-', max_size=30))
def test_any_text_is_read_or_refused(tmp_path_factory, text):
    (path := tmp_path_factory.getbasetemp() / "any.json").write_text(text)
    try:
        assert isinstance(read_document(path).values, dict)
    except dszero.ConfigError as error:
        assert str(path) in str(error)


def test_the_table_knows_every_key_of_deepspeeds_own_sections():
    from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    for section, model in (
        ("zero_optimization", DeepSpeedZeroConfig),
        ("fp16", DeepSpeedFP16Config),
        ("bf16", DeepSpeedBF16Config),
    ):
        names = {name for key, field in model.model_fields.items() for name in (key, field.alias) if name}
        assert names == KEYS[section].keys()


@pytest.mark.parametrize(("make", "name"), [(GradientMonitor, "depth"), (GPT, "layers"), (TextData, "batch_size")])
def test_a_count_that_is_used_as_it_is_must_be_an_integer(make, name):
    with pytest.raises(dszero.ConfigError, match=rf"\.{name}: 2\.0 is not valid"):
        make(**{name: 2.0})


@pytest.mark.parametrize("settings", [{"pipeline": {"stages": 2}}, {"compile": {"method": "torch"}}])
def test_what_an_old_torch_cannot_run_is_refused(settings, monkeypatch):
    monkeypatch.setattr(versions, "HAS_RECENT_TORCH", False)
    with pytest.raises(dszero.ConfigError, match=r"needs torch>=2\.11"):
        dszero.DSZeroStrategy(**settings)
