"""Triton's interpreter patches its whole language anew for every call of a helper, which is a
quarter of its time.
"""

from triton.runtime import interpreter


def patch_once_a_launch():
    patch, launch, modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if id(function.__globals__) in modules:
            return None
        modules.add(id(function.__globals__))
        return patch(function)

    def launch_afresh(*arguments, **options):
        modules.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
