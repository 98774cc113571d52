from bathyal.cli import main

main()
