from numgap.cli import main

main()
