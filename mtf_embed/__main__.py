from mtf_embed.cli.main import main

main()
