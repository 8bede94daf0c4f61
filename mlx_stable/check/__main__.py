from mlx_stable.check import main

raise SystemExit(main())
