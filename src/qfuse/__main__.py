from qfuse.cli import main

main()
