"""The page's Markdown, rendered by Chromium."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

RENDER = """async pieces => {
    const { markdownView } = await import("/stoker/page/markdown.js");
    const view = markdownView("div");
    let text = "";
    for (const piece of pieces) {
        view.show(text += piece);
        while (view.node.querySelector(".unparsed")) await new Promise(go => setTimeout(go));
    }
    const root = view.node;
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
TAGS = {"p", "hr", "a", "em", "strong", "s", "code", "pre", "figure", "figcaption", "span"}
TAGS |= {"ul", "ol", "li", "blockquote", "div", "table", "thead", "tbody", "tr", "th", "td"}
TAGS |= {"h2", "h3", "h4", "h5", "h6", "math", "mrow"}
TAGS |= {"mi", "mo", "mn", "mtext", "mspace", "msub", "msubsup"}
PIECES = ("*", "**", "_", "~~", "`", "```", "\n", "\n\n", " ", "  ", "\t", "- ", "1. ", "> ", "# ")
PIECES += ("|", "|-|", "[", "![", "](", ")", "<img src=x>", "javascript:", "http://a.test", "\\")
PIECES += ("$", "$$", "a", "2", "```py")


def code(language, text):
    caption = f"<figcaption><span>{language}</span></figcaption>"
    return f'<figure class="code">{caption}<pre><code>{text}</code></pre></figure>'


CASES = {
    "a\nb\r\n\r\nc": "<p>a\nb</p><p>c</p>",
    "# A\n---": "<h2>A</h2><hr>",
    "**a *b*** ~~c~~": "<p><strong>a <em>b</em></strong> <s>c</s></p>",
    "***a***": "<p><em><strong>a</strong></em></p>",
    "2 * 3 * 4, a_b_c, \\*d\\*, **open": "<p>2 * 3 * 4, a_b_c, *d*, **open</p>",
    "`<b>*a*` `` ` ``": "<p><code>&lt;b&gt;*a*</code> <code>`</code></p>",
    "```py\nif a:\n\n    *b*\n```\nc": (
        code("py", '<span class="keyword">if</span> a:\n\n    *b*') + "<p>c</p>"
    ),
    "a\n\n    if b:\n        c": "<p>a</p>" + code("", "if b:\n    c"),
    "```x\n```sh\nls\n```\n# a\n```\nb": code("x", "```sh\nls\n```\n# a") + "<p>b</p>",
    "```\na\n    ```\nb\n```": code("", "a\n    ```\nb"),
    "**2*3*4** **A**b **C**d *e*": (
        "<p><strong>2*3*4</strong> <strong>A</strong>b <strong>C</strong>d <em>e</em></p>"
    ),
    "是**中**的 snake\\_case \\$5": "<p>是<strong>中</strong>的 snake_case $5</p>",
    "**C:\\a\\**": "<p><strong>C:\\a\\</strong></p>",
    "| a |\n|---|\n| b | c |": (
        '<div class="table"><table><thead><tr><th>a</th></tr></thead>'
        "<tbody><tr><td>b</td><td>c</td></tr></tbody></table></div>"
    ),
    "````\n```\nunfinished": code("", "```\nunfinished"),
    "- a\n  - b\n- c": "<ul><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ul>",
    "3. a\n\n   ```\n   x\n   ```\n\n4. b\n\nc": (
        f'<ol><li value="3"><p>a</p>{code("", "x")}</li><li value="4"><p>b</p></li></ol><p>c</p>'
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
AS_TYPED = [
    "2*3*4 = 24",
    "(a+b)*(c+d)*(e), x**2 + y**2, π*r*r, 2*-3*-4, 5%*2*$3",
    "It costs $5, or $10 for two: $5-$10, $5/$6, $5 (in US$).",
    "5$ or 6$, 5 $ or 6 $",
    "$6, 5$ and $1.50; 2,000$",
    "echo $HOME/$USER ${a}${b} and $ ls $",
    r"C:\Users\me\.config, C:\_a\*.txt, \\server\share, .\.venv, \d+\.\d+",
    "def f():\n    if a:\n        return __name__",
    "src/**/*.py &copy; <b>a</b>",
    "[1]: /a",
    r"$\frac{1$ and $$a}$$",
    "$$\nx\n- 3x",
]
FORMULAS = {
    "Solve:\n$$\nx^2\n- 3x\n$$": "Solve:x2\N{MINUS SIGN}3x",
    "1. a\n   \\[\n   b\n   + c\n   \\]": "ab+c",
    r"$5 for $a_1$, \(b\), $ c $ and $$d$$.": "$5 for a1, b, c and d.",
    "$2, 3, 5$, $0, 1 + x$ and $3,5$": "2,3,5, 0,1+x and 3,5",
    r"$$\begin{aligned}a &= b \\ c &= d\end{aligned}$$": "a=bc=d",
    r"$50% + \alpha$": "50%+\N{GREEK SMALL LETTER ALPHA}",
    r"$\href{javascript:x}{a}\style{color:red}{b}\text{<b>}$": "ab<b>",
}


@pytest.fixture(scope="module")
def render(browser, server):
    with browser.new_page() as page:
        page.goto(server.url)
        yield lambda *pieces: page.evaluate(RENDER, pieces)


@pytest.mark.parametrize(("text", "html"), CASES.items())
def test_what_models_write(render, text, html):
    assert render(text)["html"] == html


@pytest.mark.parametrize("text", AS_TYPED)
def test_arithmetic_prices_paths_and_code_stay_as_typed(render, text):
    rendered = render(text)
    assert (rendered["text"], rendered["tags"]) == (text, ["p"])


@pytest.mark.parametrize(("text", "shown"), FORMULAS.items())
def test_maths_becomes_mathml(render, text, shown):
    rendered = render(text)
    assert rendered["text"] == shown
    assert "math" in rendered["tags"]
    assert not re.search(" href=| style=", rendered["html"])


def test_a_reply_that_arrives_in_pieces_looks_as_it_does_whole(render):
    text = "\n\n".join(["😀", "1. a", "2. b", *FORMULAS, *(x for x in CASES if "unfini" not in x)])
    assert render(*re.findall(r"(?s).{1,5}", text)) == render(text)


def test_only_the_end_of_a_growing_reply_is_sent_again(page, server):
    page.goto(server.url)
    sizes = []
    page.route(
        "**/markdown", lambda route: sizes.append(len(route.request.post_data)) or route.fallback()
    )
    page.evaluate(RENDER, ["A paragraph.\n\n"] * 20)
    assert len(sizes) == 20
    assert max(sizes) < 50


@settings(max_examples=100)
@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_any_text_gives_only_harmless_nodes(render, text):
    rendered = render(f"{text}\nend")
    assert set(rendered["tags"]) <= TAGS
    assert all(link.startswith("http://") for link in rendered["links"])
    assert "end" in rendered["text"]


@pytest.mark.parametrize("piece", ["> ", "- ", "*a ", "[", "`", "[a](", "| a\n", "http://", "$$"])
def test_a_model_that_repeats_itself_does_not_exhaust_the_stack(render, piece):
    assert "end" in render(piece * 5_000 + "\nend")["text"]
