from tracediff.cli import main

main(prog_name="tracediff")
