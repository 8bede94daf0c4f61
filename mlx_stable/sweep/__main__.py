from mlx_stable.sweep import main

raise SystemExit(main())
