from adaptlabel.cli.main import main

main()
