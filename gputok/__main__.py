from gputok.cli import main

main()
