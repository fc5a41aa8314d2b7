from torchdoctor.cli.main import main

main()
