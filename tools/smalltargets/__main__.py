from smalltargets.cli import main

main()
