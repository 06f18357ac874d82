from kernelkiln.cli._main import main

main()
