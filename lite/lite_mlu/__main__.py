from lite_mlu.cli import main

if __name__ == "__main__":
    main()
