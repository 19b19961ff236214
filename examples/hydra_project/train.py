"""A project in the usual layout of Lightning and Hydra. Neither its code nor its configs mention dszero.

python train.py                                  # DDP
python train.py +dszero/strategy=stage_3         # dszero
python train.py --multirun +dszero/strategy=stage_2,stage_3 model.lr=0.01,0.03
"""

import hydra
import lightning as L
from hydra.utils import instantiate


@hydra.main(config_path="configs", config_name="train", version_base="1.3")
def main(config):
    L.seed_everything(config.seed)
    model, data = instantiate(config.model), instantiate(config.data)
    trainer = instantiate(config.trainer, callbacks=list(instantiate(config.callbacks).values()))
    trainer.fit(model, data)
    loss = trainer.test(model, data, verbose=False)[0]["test_loss"]
    trainer.print(f"Test loss: {loss:.6f}")
    return loss


if __name__ == "__main__":
    main()
