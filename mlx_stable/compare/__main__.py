from mlx_stable.compare import main

raise SystemExit(main())
