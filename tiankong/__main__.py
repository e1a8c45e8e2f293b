from tiankong.cli.main import main

main()
