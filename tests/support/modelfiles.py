QUOTING = {
    "  bare # not a comment \t": "bare # not a comment",
    'he said "hi"': 'he said "hi"',
    "'single'": "'single'",
    r'"no \n escapes \u{22}"': r"no \n escapes \u{22}",
    '" spaces "  ': " spaces ",
    '"a" and "b"': 'a" and "b',
    '"two\n  # lines\t\n\n"': "two\n  # lines\t\n\n",
    '"""\nfirst "quoted"\n"""': '\nfirst "quoted"\n',
    '"""a """ inside"""': 'a """ inside',
    '"""ends in a quote""""': 'ends in a quote"',
    '""""\n"""': '"\n',
    '"\n"': "\n",
    "con\x01trolé😀": "controlé😀",
    '""': "",
}
"""What follows SYSTEM, and the text that Ollama takes from it."""
