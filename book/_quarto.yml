project:
  type: website
  output-dir: _site
format:
  html:
    theme: cosmo
    toc: true
    code-overflow: scroll
website:
  title: scit
  page-navigation: true
  search: true
  sidebar:
    style: docked
metadata-files: [sidebar.yml]
