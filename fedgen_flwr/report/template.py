"""The page's Jinja template. It is a module because a Flower bundle drops .html files."""

BODY = """\
{% macro prose(text) %}{% for part in text.split("`") %}
{%- if loop.index is even %}<code>{{ part }}</code>{% else %}{{ part }}{% endif %}
{%- endfor %}{% endmacro %}
{% macro content(block) %}
{% if block.rows %}<div class="scroll" tabindex="0"><table>
<tr>{% for heading in block.header %}<th scope="col">{{ heading }}</th>{% endfor %}</tr>
{% for row in block.rows %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</table></div>{% endif %}
{% for line in block.lines %}<p{% if block.rows %} class="small"{% endif %}>{{ prose(line) }}</p>
{% endfor %}{% endmacro %}
{% macro picture(shown) %}<figure>{% for panel in shown.panels %}
<img alt="{{ panel.text }}" width="{{ panel.width }}" src="data:image/png;base64,{{ panel.data }}">
{% endfor %}<figcaption>{{ shown.lines[0] }}</figcaption></figure>{% endmacro %}
<header><h1>{{ question }}</h1>
<p class="answer">{{ answer }}</p>
<div class="beside"><div>
{% if context %}<p>{{ context }}</p>{% endif %}
<dl>{% for term, sentences in points if sentences %}<dt>{{ term }}</dt>
<dd{% if term == "Needs attention" %} class="warning"{% endif %}>
{% for sentence in sentences %}<p>{{ prose(sentence) }}</p>{% endfor %}</dd>{% endfor %}</dl>
</div>{% if lead %}{{ picture(lead) }}{% endif %}</div></header>
<nav aria-label="Contents"><ol>{% for section in sections %}
<li><a href="#part-{{ loop.index }}">{{ section.question }}</a></li>{% endfor %}</ol></nav>
{% for section in sections %}<section id="part-{{ loop.index }}"><h2>{{ section.question }}</h2>
{% for part in section.parts %}
{% if part.panels is defined %}{{ picture(part) }}{% else %}{{ content(part) }}{% endif %}
{% endfor %}{% for part in section.details %}<details><summary>{{ part.title }}</summary>
{% if part.panels is defined %}{{ picture(part) }}{% else %}{{ content(part) }}{% endif %}
</details>{% endfor %}</section>
{% endfor %}"""

PAGE = (
    """\
<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ name }} · FedGen</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2128; background: white;
       max-width: 66rem; margin: 1.2rem auto 3rem; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1rem; font-weight: 500; color: #4a525b; margin: 0; }
h2 { font-size: 1.2rem; margin: 2.2rem 0 .5rem; }
.answer { font-size: clamp(1.15rem, 3vw, 1.6rem); font-weight: 600; line-height: 1.3;
          margin: .4rem 0 0; }
.beside { display: flex; flex-wrap: wrap; gap: 0 2rem; }
.beside > div { flex: 1 1 24rem; } .beside figure { flex: 0 1 22rem; }
p { margin: .5rem 0; } dt { font-weight: 600; margin-top: .6rem; } dd, dd p { margin: 0 0 .2rem; }
.warning { background: #fff4d6; padding: .3rem .6rem; border-left: 3px solid #9a6700; }
nav { border-top: 1px solid #d5d9de; margin-top: 1rem; } nav ol { columns: 18rem; }
a { color: #0060a8; } summary { cursor: pointer; color: #0060a8; margin: .4rem 0; }
figure { margin: 1rem 0; } img { max-width: 100%; vertical-align: bottom; margin: 0 .5rem .5rem 0; }
figcaption, .small { color: #4a525b; font-size: .9rem; }
.scroll { overflow: auto; max-height: 42rem; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: .9rem;
        overflow-wrap: normal; }
th, td { padding: .2rem 1.1rem .2rem 0; text-align: left; border-bottom: 1px solid #e4e7eb; }
td { white-space: nowrap; } th { position: sticky; top: 0; background: white; }
code { background: #f4f6f8; font-size: .9em; }
</style></head><body>
"""
    + BODY
    + "</body></html>\n"
)
