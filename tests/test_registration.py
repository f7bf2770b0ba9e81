"""The package imports lazily, and Keras still finds its classes."""

import ast
from pathlib import Path

import tiny

import keras_rwnn
from keras_rwnn.registration import MODULE_NAMES

PACKAGE_DIRECTORY = Path(keras_rwnn.__file__).parent
# One process for all orders: importing Keras again is fast while its submodules stay loaded.
IMPORT_ORDERS_SCRIPT = """
import sys
import keras_rwnn
assert not {"keras", "tensorflow", "jax", "numpy"} & set(sys.modules)
for statements in (
    "import keras",
    "import keras, keras_rwnn",
    "import keras_rwnn.backend, keras",
    "import keras_rwnn.layers.ensemble, keras",
):
    exec(statements)
    print(type(keras.saving.load_model(sys.argv[1]).layers[-1]).__module__)
    keras.saving.get_custom_objects().clear()
    for name in list(sys.modules):
        if name == "keras" or name.startswith("keras_rwnn"):
            del sys.modules[name]
"""


def test_load_model_finds_the_layers_in_every_import_order(tmp_path):
    path = tmp_path / "ensemble.keras"
    keras_rwnn.build_ensemble(tiny.make_chain(length=1, nodes=1)).save(path)
    output = tiny.run_python("-c", IMPORT_ORDERS_SCRIPT, path)
    assert output.split() == ["keras_rwnn.layers.ensemble"] * 4


def test_every_module_that_registers_a_class_is_listed():
    expected = {
        ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts)
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        if "\n@keras.saving.register_keras_serializable" in path.read_text("utf-8")
    }
    assert set(MODULE_NAMES) == expected


def test_lazy_names_are_those_that_type_checkers_see():
    tree = ast.parse((PACKAGE_DIRECTORY / "__init__.py").read_text("utf-8"))
    (type_checking_block,) = (node for node in tree.body if isinstance(node, ast.If))
    expected = {}
    exec(ast.unparse(type_checking_block.body), {}, expected)
    assert {name: getattr(keras_rwnn, name) for name in keras_rwnn.__all__} == expected
    assert set(expected) <= set(dir(keras_rwnn))
    assert not hasattr(keras_rwnn, "absent_name")
