import functools

from torchswarm.studies.config import targets


def apply_function(x, function, scale):
    return scale * function(x)


def build_partial(exponent):
    return functools.partial(pow, exp=exponent)


class FunctionList:
    def __init__(self, functions):
        self.functions = functions


SQUARE_SPEC = {"_target_": "builtins.pow", "_partial_": True, "exp": 2}


def test_function_with_keywords_becomes_a_plain_partial():
    spec = {"_target_": f"{__name__}.apply_function", "function": SQUARE_SPEC, "scale": 2}
    function = targets.build_target(spec, "task.function", call_functions=False)
    assert type(function) is functools.partial
    assert type(function.keywords["function"]) is functools.partial
    assert function.func is apply_function
    assert function(3) == 18


def test_partials_from_factories_and_inside_objects_are_plain():
    factory_spec = {"_target_": f"{__name__}.build_partial", "_partial_": False, "exponent": 2}
    list_spec = {"_target_": f"{__name__}.FunctionList", "functions": [SQUARE_SPEC]}
    factory_result = targets.build_target(factory_spec, "", call_functions=False)
    function_list = targets.build_target(list_spec, "", call_functions=False)
    for function in (factory_result, *function_list.functions):
        assert type(function) is functools.partial
        assert function(3) == 9
