from pyg_fair_impute.evaluation.papers.command import main

if __name__ == "__main__":
    main()
