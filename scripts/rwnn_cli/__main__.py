from rwnn_cli.main import main

main()
