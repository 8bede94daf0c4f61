from mlx_stable.doctor import main

raise SystemExit(main())
