from hitfinder.cli import main

main()
