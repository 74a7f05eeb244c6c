from streamdet_tools.cli import main

main(prog_name="streamdet")
