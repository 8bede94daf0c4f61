from mlx_stable.export import main

raise SystemExit(main())
