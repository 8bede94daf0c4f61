from mlx_stable.predict import main

raise SystemExit(main())
