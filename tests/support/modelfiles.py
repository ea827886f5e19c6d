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
    "zero\u200bwidth\xa0é😀": "zerowidthé😀",
    '""': "",
}
"""What follows SYSTEM, and the text that Ollama takes from it."""
