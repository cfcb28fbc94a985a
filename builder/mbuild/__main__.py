from mbuild.cli import main

main()
