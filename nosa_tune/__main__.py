from nosa_tune.cli.main import main

main()
