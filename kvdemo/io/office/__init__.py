"""Word (.docx) and RTF files, by way of anydoc.

anydoc resolves lists, tables and notes. It does not know symbol fonts, form fields, headers, superscripts, subscripts
or hidden text. So `word` and `rtf` first rewrite a file. They spell the first three out as ordinary text, and give
the last three as the styles that anydoc does report: bold, italic and struck. `markup` then reads those back.
"""
