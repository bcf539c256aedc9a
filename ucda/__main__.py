from ucda.cli.main import main

main()
