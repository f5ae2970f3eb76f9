"""The CSS of an evaluation's results. It is apart from them so that the server starts without matplotlib."""

STYLE = """
.kv-evidence table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 13px; margin: 6px 0 }
.kv-evidence th, .kv-evidence td { padding: 4px 10px; text-align: center; border: 0; border-bottom: 1px solid #8884 }
.kv-evidence tr { border: 0 }
.kv-evidence th:first-child { text-align: left }
.kv-evidence small { display: block; font-size: 11px; opacity: .85 }
.kv-evidence td span { display: inline-block }
.kv-evidence dt { display: inline; font-weight: 600 }
.kv-evidence dd { display: inline; margin: 0 }
.kv-evidence dl div { margin: 2px 0 }
.kv-evidence .scroll { overflow-x: auto }
.kv-evidence .maps { display: flex; flex-wrap: wrap; gap: 8px 28px }
.kv-evidence caption { text-align: left; font-weight: 600 }
.kv-evidence .advice { font-size: 1.1em; max-width: 60em; padding: 10px 14px; background: #009e7320 }
.kv-evidence .chart { overflow-x: auto }
.kv-evidence .chart svg { width: 100%; min-width: 700px; max-width: 1080px; height: auto }
.kv-evidence .plain { overflow-x: auto }
.kv-evidence .plain :is(th, td) { text-align: left; vertical-align: top; white-space: pre-wrap }
.kv-evidence details details { margin-left: 1.2em }
.kv-evidence.kv-evidence h3 { margin: 1.4em 0 .5em }
.kv-evidence summary { cursor: pointer; margin: 6px 0 }
@media (max-width: 480px) {
  /* A strategy's name takes a line of its own, and its results share the width below. */
  .kv-evidence .scroll table { width: 100% }
  .kv-evidence .scroll tr { display: grid; grid-template-columns: repeat(var(--columns), minmax(76px, 1fr)) }
  .kv-evidence .scroll tr > * { padding: 4px 2px; font-size: 12px }
  .kv-evidence .scroll tr > :first-child { grid-column: 1 / -1; border: 0; padding-top: 8px; font-weight: 700 }
  .kv-evidence .scroll tr:first-child th:first-child { display: none }
  .kv-evidence small span { display: block }
  .kv-evidence .between { display: none }
}
"""
