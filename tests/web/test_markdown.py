"""The page's Markdown, rendered by Chromium."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

RENDER = """async text => {
    const { markdown } = await import("/stoker/page/markdown/blocks.js");
    const root = document.createElement("div");
    root.append(...markdown(text));
    root.querySelectorAll("button").forEach(node => node.remove());
    const nodes = [...root.querySelectorAll("*")];
    for (const node of nodes) for (const name of ["title", "target", "rel", "tabindex"]) {
        node.removeAttribute(name);
    }
    return {
        html: root.innerHTML,
        text: root.textContent,
        tags: nodes.map(node => node.localName),
        links: [...root.querySelectorAll("a")].map(node => node.getAttribute("href")),
    };
}"""
TAGS = {"p", "br", "hr", "a", "em", "strong", "del", "code", "pre", "figure", "figcaption", "span"}
TAGS |= {"ul", "ol", "li", "blockquote", "div", "table", "thead", "tbody", "tr", "th", "td"}
TAGS |= {"h2", "h3", "h4", "h5", "h6"}
PIECES = ("*", "**", "_", "~~", "`", "```", "\n", "\n\n", " ", "  ", "\t", "- ", "1. ", "> ", "# ")
PIECES += ("|", "|-|", "[", "![", "](", ")", "<img src=x>", "javascript:", "http://a.test", "\\")


def code(language, text):
    caption = f"<figcaption><span>{language}</span></figcaption>"
    return f'<figure class="code">{caption}<pre><code>{text}</code></pre></figure>'


CASES = {
    "a\nb\r\n\r\nc": "<p>a<br>b</p><p>c</p>",
    "# A\n---": "<h2>A</h2><hr>",
    "**a *b*** ~~c~~": "<p><strong>a <em>b</em></strong> <del>c</del></p>",
    "***a***": "<p><em><strong>a</strong></em></p>",
    "2 * 3 * 4, a_b_c, \\*d\\*, **open": "<p>2 * 3 * 4, a_b_c, *d*, **open</p>",
    "`<b>*a*` `` ` ``": "<p><code>&lt;b&gt;*a*</code> <code>`</code></p>",
    "```py\nif a:\n\n    *b*\n```\nc": code("py", "if a:\n\n    *b*") + "<p>c</p>",
    "````\n```\nunfinished": code("", "```\nunfinished"),
    "- a\n  - b\n- c": "<ul><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ul>",
    "3. a\n\n   ```\n   x\n   ```\n\n4. b\n\nc": (
        f'<ol start="3"><li><p>a</p>{code("", "x")}</li><li><p>b</p></li></ol><p>c</p>'
    ),
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "| a | b |\n|---|--:|\n| `x\\|y` | 2 |": (
        '<div class="table"><table><thead><tr><th>a</th><th class="right">b</th></tr></thead>'
        '<tbody><tr><td><code>x|y</code></td><td class="right">2</td></tr></tbody></table></div>'
    ),
    "[*a*](https://a.test/b_(c))": '<p><a href="https://a.test/b_(c)"><em>a</em></a></p>',
    "(see http://a.test/b_c_d).": (
        '<p>(see <a href="http://a.test/b_c_d">http://a.test/b_c_d</a>).</p>'
    ),
    "![a](http://a.test/a.png)": '<p><a href="http://a.test/a.png">Image: a</a></p>',
    "[a](javascript:alert(1)) [b](data:text/html,x) [c](/api/tags)": (
        "<p>[a](javascript:alert(1)) [b](data:text/html,x) [c](/api/tags)</p>"
    ),
}


@pytest.fixture(scope="module")
def render(browser, server):
    with browser.new_page() as page:
        page.goto(server.url)
        yield lambda text: page.evaluate(RENDER, text)


@pytest.mark.parametrize(("text", "html"), CASES.items())
def test_what_models_write(render, text, html):
    assert render(text)["html"] == html


@settings(max_examples=150)
@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_any_text_gives_only_harmless_nodes(render, text):
    rendered = render(f"{text}\nend")
    assert set(rendered["tags"]) <= TAGS
    assert all(link.startswith("http://") for link in rendered["links"])
    assert "end" in rendered["text"]


@pytest.mark.parametrize("piece", ["> ", "- ", "*a ", "[", "`", "[a](", "| a\n", "-", "http://"])
def test_a_model_that_repeats_itself_does_not_exhaust_the_stack(render, piece):
    assert "end" in render(piece * 20_000 + "\nend")["text"]
