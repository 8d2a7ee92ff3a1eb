from kvpack.cli import main

main()
