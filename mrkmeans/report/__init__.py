"""A command's result (`command_result`), and its renderings: the terminal summary, --json and report.html.

`analysis`, `result_warnings`, `cluster_descriptions` and `stability` compute the content. `summary` formats it as text,
`json_fields` as JSON, and the other modules as one offline HTML file.
"""
