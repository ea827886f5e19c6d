// How a diagnosis looks: the verdict, each cause with its evidence and fix, and what is still open.

import { h } from "../dom.js";
import { count } from "../format.js";
import { icon } from "../icons.js";
import { facts, notice, withCode } from "../widgets.js";

const SEVERITIES = { fault: "Fault", warning: "Warning", info: "Note" };
const VERDICTS = { inconclusive: "info", "not-a-log": "info" };

export function diagnosisView({ verdict, summary, findings, facts: known, unexplained, collect }) {
  return [
    notice(VERDICTS[verdict] ?? verdict, summary),
    findings.map(findingView),
    unexplained.length > 0 && section("Failures that no finding explains", evidenceView(unexplained)),
    collect.length > 0 && section("What would settle it", h("ul", collect.map((step) => h("li", withCode(step))))),
    Object.keys(known).length > 0 && section("What the doctor saw", facts(known)),
  ];
}

function section(title, body) {
  return h("section.aside", h("h3", title), body);
}

function findingView({ code, severity, summary, cost, fix, evidence, symptoms }) {
  const remark = (name, text) => text && h("div", h("dt", name), h("dd", withCode(text)));
  const symptom = (each) => h("div.symptom", h("p", withCode(each.summary)), evidenceView(each.evidence));
  return h(
    `article.finding.${severity}`,
    h("header", icon(severity), h("b", SEVERITIES[severity]), h("span", code)),
    h("h3", withCode(summary)),
    evidenceView(evidence),
    h("dl", remark("Cost", cost), remark("Fix", fix)),
    symptoms.length > 0 && h("details", h("summary", `${count(symptoms.length, "symptom")} of this`), symptoms.map(symptom)),
  );
}

function evidenceView(evidence) {
  const row = ({ file, line, text }) => h("li", h("span", line || file), h("samp", text));
  return evidence.length > 0 && h("ul.evidence", evidence.map(row));
}
