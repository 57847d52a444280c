exports_files([
    "check_imports.py",
    "run_pytest.py",
])
