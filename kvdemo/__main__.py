from kvdemo.cli import main

raise SystemExit(main())
