import pytest

pytest.register_assert_rewrite("frameworks.checks", "frameworks.recipe", "frameworks.hugging_face")
