from tests.support.files import write_toml


def write_python_source(directory, code_by_path):
    """Write the modules, and return a source file for the two-class model from `network:build_model`."""
    for relative_path, code in code_by_path.items():
        (directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (directory / relative_path).write_text(code)
    model_table = {"loader": "python", "function": "network:build_model", "classes": ["sky", "road"]}
    return write_toml(directory / "source.toml", {"name": "python", "model": model_table})
