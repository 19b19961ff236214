from dszero.cli import main

main()
