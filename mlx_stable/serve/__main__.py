from mlx_stable.serve import main

raise SystemExit(main())
