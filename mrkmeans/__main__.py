from mrkmeans.cli import main

main()
