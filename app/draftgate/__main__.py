from draftgate.cli.main import main

raise SystemExit(main())
