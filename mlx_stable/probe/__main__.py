from mlx_stable.probe import main

raise SystemExit(main())
