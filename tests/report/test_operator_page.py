from docs import generate_operators


def test_the_operator_page_is_current():
    written = generate_operators.PAGE.read_text(encoding="utf-8")
    assert written == generate_operators.page(), "Run: python docs/generate_operators.py"
