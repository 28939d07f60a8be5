from docs import generate_onnx_operators


def test_the_page_of_operators_is_current():
    written = generate_onnx_operators.PAGE.read_text(encoding="utf-8")
    assert written == generate_onnx_operators.page(), "Run: python docs/generate_onnx_operators.py"
