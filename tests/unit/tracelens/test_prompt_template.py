from hypothesis import given, settings, strategies as st

from tracelens.support.prompt_template import extract_variable_values, render_prompt

TEMPLATE_TOKENS = st.lists(st.sampled_from(["{{a}}", "{{ b }}", "{{c}}", "x", " ", "{"]))
VARIABLE_VALUES = st.text("x {a}")


@settings(max_examples=300, derandomize=True)
@given(TEMPLATE_TOKENS, VARIABLE_VALUES, VARIABLE_VALUES)
def test_extracted_variable_values_render_the_same_prompt(tokens, a_value, b_value):
    template = "".join(tokens)
    rendered_text = render_prompt(template, ["a", "b"], {"a": a_value, "b": b_value})
    values = extract_variable_values(rendered_text, template, ["a", "b"])
    if values:
        assert render_prompt(template, list(values), values) == rendered_text
    if tokens.count("{{a}}") + tokens.count("{{ b }}") == 1:
        assert values in ({"a": a_value}, {"b": b_value})
