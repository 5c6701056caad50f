from pyg_fair_impute.cli import main

if __name__ == "__main__":
    main()
