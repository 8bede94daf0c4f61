from mlx_stable.studio import main

raise SystemExit(main())
