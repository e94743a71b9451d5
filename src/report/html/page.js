
"use strict";
const getElement = (id) => document.getElementById(id);
const report = JSON.parse(getElement("data").textContent);
const checkpoints = report.checkpoints.filter((checkpoint) => checkpoint.status !== "unchecked");
const binCount = report.positionBins.length;
const selection = { checkpointIndex: 0, binIndex: 0 };
const darkModeQuery = matchMedia("(prefers-color-scheme: dark)");

// Lengths are in CSS pixels. Every chart is drawn at its displayed size, so measured text has its displayed width.
const LABEL_FONT = "12px system-ui, sans-serif";
const LABEL_HEIGHT = 14;
const LABEL_GAP = 10;
const X_AXIS_HEIGHT = 22;
const LOG_AXIS_WIDTH = 42;
const MARKER_WIDTH = 14;

// The heat map's metrics, by their key in a checkpoint. The color scale spans 10^minExponent to 10^maxExponent.
const METRICS = {
  toleranceRatios: {
    name: report.isReplayed ? "local error ÷ tolerance" : "difference ÷ threshold",
    caption: report.isReplayed ? "Relative L2 local error ÷ tolerance" : "Relative L2 difference ÷ threshold",
    minExponent: -2,
    maxExponent: 2,
  },
  differences: { name: "difference", caption: "Relative L2 difference between the sides", minExponent: -7, maxExponent: 0 },
};

// ---- Formatting and DOM construction

const clamp = (value, min, max) => Math.max(min, Math.min(max, value));
const formatError = (value) => (value === null ? "-" : value === 0 ? "0" : value.toExponential(1).replace("+", ""));
const formatPower = (exponent) => (exponent === 0 ? "1" : `1e${exponent}`);
const formatPosition = ({ seq, pos }) => (seq ? `${pos} (seq ${seq})` : `${pos}`);
const formatStatus = (status) => (status === "inherited" ? "propagated" : status);
const getThemeColor = (variable) => getComputedStyle(document.body).getPropertyValue(variable);

// The encoding clamps smaller magnitudes, and zero, to this power of ten.
const MIN_ENCODED_EXPONENT = -8;

// Returns log10 of the magnitude that `encode_magnitude` in mod.rs encoded as `character`.
const decodeExponent = (character) => (character.charCodeAt(0) - "]".charCodeAt(0)) / 3 + MIN_ENCODED_EXPONENT;

// Strings in `children` become text nodes, so they are never parsed as markup.
function createElement(tag, attributes, ...children) {
  const isSvg = ["svg", "path", "rect", "text"].includes(tag);
  const element = isSvg ? document.createElementNS(getElement("error-chart").namespaceURI, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function createLegend(caption, entries) {
  return [createElement("span", { class: "caption" }, caption), ...entries.map((entry) => createElement("span", {}, ...entry))];
}

// ---- Axes

const measuringContext = Object.assign(document.createElement("canvas").getContext("2d"), { font: LABEL_FONT });
const measureLabel = (text) => measuringContext.measureText(text).width;

function truncateLabel(text, maxWidth) {
  let label = text;
  for (let length = text.length - 1; length > 0 && measureLabel(label) > maxWidth; length--) label = `${text.slice(0, length)}…`;
  return label;
}

// Selects labels that are at least `gap` apart. `createLabel(index)` returns a label with its `start` and `end` on the axis.
// The labels at `priorityIndices` are preferred. The others are evenly spaced, with the smallest power-of-two stride that fits.
function selectLabels(count, createLabel, gap, priorityIndices = []) {
  // The 0.01 absorbs floating-point error where labels are exactly `gap` apart.
  const overlaps = (a, b) => Math.max(a.start, b.start) - Math.min(a.end, b.end) < gap - 0.01;
  const fitsStride = (stride) => {
    // The first label is excluded, because clamping to the axis can shift it toward the second.
    for (let index = 2 * stride; index < count - 1; index += stride) {
      if (overlaps(createLabel(index - stride), createLabel(index))) return false;
    }
    return true;
  };
  let stride = 1;
  while (!fitsStride(stride)) stride *= 2;
  const stridedIndices = Array.from({ length: Math.ceil(count / stride) }, (_, index) => index * stride);
  const labels = [];
  for (const label of [...priorityIndices, ...stridedIndices].map((index) => createLabel(index))) {
    if (!labels.some((other) => overlaps(label, other))) labels.push(label);
  }
  return labels;
}

// Selects the labels of a horizontal axis from `minX` to `maxX`. Each is centered on `getX(index)` unless that crosses an end.
function selectXLabels(count, getText, getX, minX, maxX) {
  const createLabel = (index) => {
    const text = truncateLabel(getText(index), maxX - minX);
    const width = measureLabel(text);
    const start = clamp(getX(index) - width / 2, minX, maxX - width);
    return { text, start, end: start + width };
  };
  return selectLabels(count, createLabel, LABEL_GAP, [0, count - 1]);
}

function drawXAxis(svg, width, height, count, getText, getX) {
  for (const { text, start } of selectXLabels(count, getText, getX, LOG_AXIS_WIDTH, width)) {
    svg.append(createElement("text", { x: start, y: height - 5 }, text));
  }
}

// Draws a logarithmic y axis with grid lines, and returns the function that maps an exponent to its y coordinate.
function drawLogAxis(svg, width, height, minExponent, maxExponent) {
  const top = LABEL_HEIGHT / 2 + 1;
  const decadeHeight = (height - top - X_AXIS_HEIGHT) / (maxExponent - minExponent);
  const getY = (exponent) => top + (maxExponent - clamp(exponent, minExponent, maxExponent)) * decadeHeight;
  svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
  const stride = Math.ceil((LABEL_HEIGHT + 4) / decadeHeight);
  for (let exponent = maxExponent; exponent >= minExponent; exponent -= stride) {
    const y = getY(exponent);
    svg.append(createElement("path", { class: "grid", d: `M${LOG_AXIS_WIDTH - 2} ${y}H${width}` }));
    svg.append(createElement("text", { x: LOG_AXIS_WIDTH - 6, y: y + 4, "text-anchor": "end" }, formatPower(exponent)));
  }
  return getY;
}

// ---- The heat map of checkpoint by position

const maxNameWidth = checkpoints.reduce((width, checkpoint) => Math.max(width, measureLabel(checkpoint.name)), 0);

// Lightness changes monotonically away from the background's, so the scale does not depend on hue.
function getCellColor({ minExponent, maxExponent }, exponent) {
  const fraction = clamp((exponent - minExponent) / (maxExponent - minExponent), 0, 1);
  const lightness = darkModeQuery.matches ? 18 + 68 * fraction : 93 - 71 * fraction;
  return `hsl(${fraction > 0.5 ? 25 : 210} ${Math.abs(fraction - 0.5) * 110 + 20}% ${lightness}%)`;
}

// `left` is the x coordinate of the first cell, and `height` excludes the x axis.
function getMapLayout() {
  const width = getElement("map-container").clientWidth;
  const height = clamp(checkpoints.length * LABEL_HEIGHT, 60, 420);
  const left = Math.ceil(Math.min(maxNameWidth + MARKER_WIDTH, width / 2));
  return { width, height, left, cellWidth: (width - left) / binCount, cellHeight: height / checkpoints.length };
}

// Cells that are smaller than a pixel are merged, and show their maximum.
function drawMapCells(context, { left, cellWidth, cellHeight }, metricKey) {
  const rowStride = Math.ceil(1 / cellHeight);
  const binStride = Math.ceil(1 / cellWidth);
  const getX = (binIndex) => Math.round(left + Math.min(binIndex, binCount) * cellWidth);
  const getY = (rowIndex) => Math.round(Math.min(rowIndex, checkpoints.length) * cellHeight);
  const colorCache = {};
  for (let rowIndex = 0; rowIndex < checkpoints.length; rowIndex += rowStride) {
    const encodedRows = checkpoints.slice(rowIndex, rowIndex + rowStride).map((checkpoint) => checkpoint[metricKey]);
    for (let binIndex = 0; binIndex < binCount; binIndex += binStride) {
      // The encoding preserves order, and a space means no value.
      let maxCharacter = " ";
      for (const encodedRow of encodedRows) {
        for (const character of encodedRow.slice(binIndex, binIndex + binStride)) {
          if (character > maxCharacter) maxCharacter = character;
        }
      }
      if (maxCharacter === " ") continue;
      context.fillStyle = colorCache[maxCharacter] ??= getCellColor(METRICS[metricKey], decodeExponent(maxCharacter));
      const x = getX(binIndex);
      const y = getY(rowIndex);
      context.fillRect(x, y, getX(binIndex + binStride) - x, getY(rowIndex + rowStride) - y);
    }
  }
}

function drawMapAxes(context, { width, height, left, cellWidth, cellHeight }) {
  const getLabelY = (rowIndex) => clamp((rowIndex + 0.5) * cellHeight, LABEL_HEIGHT / 2, height - LABEL_HEIGHT / 2);
  Object.assign(context, { font: LABEL_FONT, textAlign: "right", textBaseline: "middle", fillStyle: getThemeColor("--fault") });
  const divergedIndices = checkpoints.flatMap((checkpoint, index) => (checkpoint.status === "diverged" ? [index] : []));
  for (const rowIndex of divergedIndices) {
    context.fill(new Path2D(`M${left - 3} ${clamp((rowIndex + 0.5) * cellHeight, 4, height)}l-7 -4v8z`));
  }
  context.fillStyle = getThemeColor("--muted-text");
  const createRowLabel = (rowIndex) => {
    const y = getLabelY(rowIndex);
    return { text: checkpoints[rowIndex].name, y, start: y - LABEL_HEIGHT / 2, end: y + LABEL_HEIGHT / 2 };
  };
  const priorityIndices = [...divergedIndices.slice(0, 1), 0, checkpoints.length - 1];
  for (const { text, y } of selectLabels(checkpoints.length, createRowLabel, 0, priorityIndices)) {
    context.fillText(truncateLabel(text, left - MARKER_WIDTH), left - MARKER_WIDTH, y);
  }
  context.textAlign = "left";
  const getBinText = (binIndex) => formatPosition(report.positionBins[binIndex][0]);
  const getBinX = (binIndex) => left + (binIndex + 0.5) * cellWidth;
  for (const { text, start } of selectXLabels(binCount, getBinText, getBinX, left, width)) {
    context.fillText(text, start, height + X_AXIS_HEIGHT / 2 + 2);
  }
}

function drawMap() {
  const canvas = getElement("map");
  const layout = getMapLayout();
  const metricKey = getElement("metric").value;
  canvas.width = layout.width * devicePixelRatio;
  canvas.height = (layout.height + X_AXIS_HEIGHT) * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  drawMapCells(context, layout, metricKey);
  drawMapAxes(context, layout);
  const metric = METRICS[metricKey];
  const entries = [];
  for (let exponent = metric.minExponent; exponent <= metric.maxExponent; exponent++) {
    entries.push([createElement("i", { style: `background: ${getCellColor(metric, exponent)}` }), formatPower(exponent)]);
  }
  entries.push([createElement("span", { style: "color: var(--fault)" }, "▶"), " diverged"]);
  getElement("map-legend").replaceChildren(...createLegend(`${metric.caption}:`, entries));
}

// ---- The line chart of error by checkpoint

function drawErrorChart() {
  const svg = getElement("error-chart");
  const width = getElement("map-container").clientWidth;
  const height = 200;
  const allSeries = [
    { key: "difference", className: "difference", name: "difference between the sides" },
    { key: "tolerance", className: "tolerance", name: report.isReplayed ? "tolerance" : "threshold" },
    { key: "localError", className: "local-error", name: "local error" },
  ];
  const seriesList = allSeries.filter(({ key }) => key === "difference" || checkpoints.some((checkpoint) => checkpoint[key] !== null));
  const values = checkpoints.flatMap((checkpoint) => seriesList.map(({ key }) => checkpoint[key]));
  const exponents = values.filter((value) => value > 0).map(Math.log10);
  const maxExponent = Math.ceil(exponents.reduce((a, b) => Math.max(a, b), -6));
  const minExponent = Math.max(-9, Math.floor(exponents.reduce((a, b) => Math.min(a, b), maxExponent - 1)));
  svg.replaceChildren();
  const getY = drawLogAxis(svg, width, height, minExponent, maxExponent);
  const left = LOG_AXIS_WIDTH + 4;
  const pointSpacing = (width - left - 6) / Math.max(1, checkpoints.length - 1);
  const getX = (index) => left + index * pointSpacing;
  for (const { key, className } of seriesList) {
    const points = checkpoints.flatMap((checkpoint, index) => (checkpoint[key] === null ? [] : `${getX(index)} ${getY(Math.log10(checkpoint[key]))}`));
    // The final segment makes a single point visible.
    if (points.length > 0) svg.append(createElement("path", { class: className, d: `M${points.join("L")}h1` }));
  }
  const createCross = (x, y) => createElement("path", { class: "fault", d: `M${x - 4} ${y - 4}l8 8m0 -8l-8 8` });
  for (const [index, checkpoint] of checkpoints.entries()) {
    // A non-finite error is null in JSON.
    const error = checkpoint.localError ?? checkpoint.difference ?? Infinity;
    if (checkpoint.status === "diverged") svg.append(createCross(getX(index), getY(Math.log10(error))));
  }
  drawXAxis(svg, width, height, checkpoints.length, (index) => checkpoints[index].name, getX);
  const createSwatch = (path) => createElement("svg", { viewBox: "0 0 26 10" }, path);
  const entries = seriesList.map(({ className, name }) => [createSwatch(createElement("path", { class: className, d: "M0 5h26" })), name]);
  entries.push([createSwatch(createCross(13, 5)), "diverged"]);
  getElement("error-legend").replaceChildren(...createLegend("Relative L2 error of each checkpoint's worst row:", entries));
  svg.onclick = (event) => selectCell(Math.round((event.clientX - svg.getBoundingClientRect().left - left) / pointSpacing));
}

// ---- The details of the selected checkpoint

// Each character of `encodedValues` is one bar. Together the bars cover `itemCount` heads or columns.
function createBarChart(title, encodedValues, itemCount) {
  if (!encodedValues) return [];
  const svg = createElement("svg", { role: "img", "aria-label": title });
  const width = getElement("details").clientWidth;
  const height = 96;
  const exponents = [...encodedValues].map(decodeExponent);
  const maxExponent = Math.ceil(Math.max(MIN_ENCODED_EXPONENT + 2, ...exponents));
  const minExponent = clamp(Math.ceil(Math.min(...exponents)) - 1, MIN_ENCODED_EXPONENT, maxExponent - 2);
  const getY = drawLogAxis(svg, width, height, minExponent, maxExponent);
  const barSpacing = (width - LOG_AXIS_WIDTH) / exponents.length;
  const barWidth = barSpacing > 5 ? barSpacing - 2 : barSpacing;
  const getLeft = (index) => LOG_AXIS_WIDTH + index * barSpacing;
  for (const [index, exponent] of exponents.entries()) {
    const y = getY(exponent);
    svg.append(createElement("rect", { class: "bar", x: getLeft(index), y, width: barWidth, height: getY(minExponent) - y }));
  }
  const itemsPerBar = Math.ceil(itemCount / exponents.length);
  drawXAxis(svg, width, height, exponents.length, (index) => `${index * itemsPerBar}`, (index) => getLeft(index) + barWidth / 2);
  return [createElement("h3", {}, title), svg];
}

function createTable(title, headings, rows) {
  if (rows.length === 0) return [];
  const createRow = (cellTag, cells) => createElement("tr", {}, ...cells.map((cell) => createElement(cellTag, {}, `${cell}`)));
  const table = createElement("table", {}, createRow("th", headings), ...rows.map((cells) => createRow("td", cells)));
  return [createElement("h3", {}, title), table];
}

function createTopTokenTable(topTokens) {
  if (!topTokens) return [];
  const formatToken = ([id, text, logit] = ["", "", null]) => [text ? `${JSON.stringify(text)} ${id}` : id, logit?.toFixed(3) ?? "-"];
  const [candidateTokens, referenceTokens] = topTokens.sides;
  const rows = candidateTokens.map((token, rank) => [...formatToken(token), ...formatToken(referenceTokens[rank])]);
  return createTable(`Top tokens at position ${formatPosition(topTokens.position)}`, ["candidate", "logit", "reference", "logit"], rows);
}

function describeErrors({ difference, localError, tolerance, format }) {
  const parts = [`difference between the sides ${formatError(difference)}`];
  // A checkpoint has a numeric format if it was replayed.
  if (format !== null) parts.push(`local error ${formatError(localError)}`, `tolerance ${formatError(tolerance)} for ${format}`);
  else if (tolerance !== null) parts.push(`threshold ${formatError(tolerance)}`);
  return `Relative L2: ${parts.join("; ")}.`;
}

function selectCell(checkpointIndex, binIndex = selection.binIndex) {
  selection.checkpointIndex = clamp(checkpointIndex, 0, checkpoints.length - 1);
  selection.binIndex = clamp(binIndex, 0, binCount - 1);
  getElement("chosen").selectedIndex = selection.checkpointIndex;
  const { left, cellWidth, cellHeight } = getMapLayout();
  Object.assign(getElement("selected-cell").style, {
    left: `${left + selection.binIndex * cellWidth}px`,
    top: `${selection.checkpointIndex * cellHeight}px`,
    width: `${cellWidth}px`,
    height: `${cellHeight}px`,
  });
  const checkpoint = checkpoints[selection.checkpointIndex];
  const worstRows = checkpoint.worstElements.map(([position, column, values]) => [formatPosition(position), column, ...values]);
  getElement("details").replaceChildren(
    createElement("p", {}, createElement("b", {}, formatStatus(checkpoint.status)), `. ${describeErrors(checkpoint)}`),
    ...createBarChart("Difference by head (relative L2)", checkpoint.headDifferences, checkpoint.headDifferences?.length),
    ...createBarChart("Difference by column (relative L2)", checkpoint.columnDifferences, checkpoint.width),
    ...createTable("Worst values", ["position", "column", "candidate", "reference"], worstRows),
    ...createTopTokenTable(report.topTokens[selection.binIndex]),
  );
}

// ---- Initialization

function drawCharts() {
  drawMap();
  drawErrorChart();
  selectCell(selection.checkpointIndex);
}

// Selects the first divergence, or else the last cell.
function initializeSelection() {
  const divergence = report.firstDivergence;
  if (!divergence) {
    Object.assign(selection, { checkpointIndex: checkpoints.length - 1, binIndex: binCount - 1 });
    return;
  }
  const comparePositions = (a, b) => (a.seq ?? 0) - (b.seq ?? 0) || a.pos - b.pos;
  selection.checkpointIndex = checkpoints.findIndex((checkpoint) => checkpoint.name === divergence.checkpoint);
  selection.binIndex = report.positionBins.findIndex(([, lastPosition]) => comparePositions(lastPosition, divergence.position) >= 0);
}

function initializeCharts() {
  const metricSelect = getElement("metric");
  for (const [key, { name }] of Object.entries(METRICS)) {
    // With --atol or --rtol, there is no tolerance or threshold to divide by.
    const isAvailable = key === "differences" || checkpoints.some((checkpoint) => checkpoint[key] !== "");
    if (isAvailable) metricSelect.append(createElement("option", { value: key }, name));
  }
  metricSelect.onchange = drawMap;
  const checkpointSelect = getElement("chosen");
  for (const { name, status } of checkpoints) {
    checkpointSelect.append(createElement("option", {}, status === "ok" ? name : `${name} (${formatStatus(status)})`));
  }
  checkpointSelect.onchange = () => selectCell(checkpointSelect.selectedIndex);
  getElement("map").onclick = (event) => {
    const { left, cellWidth, cellHeight } = getMapLayout();
    selectCell(Math.floor(event.offsetY / cellHeight), Math.floor((event.offsetX - left) / cellWidth));
  };
  initializeSelection();
  const initialWidth = document.body.clientWidth;
  drawCharts();
  // Drawing can add a scroll bar, which narrows the page without a resize event.
  if (document.body.clientWidth !== initialWidth) drawCharts();
  addEventListener("resize", drawCharts);
  darkModeQuery.addEventListener("change", drawCharts);
}

async function copyCommand() {
  // The selection remains for a manual copy if the browser denies clipboard access.
  getSelection().selectAllChildren(getElement("command"));
  try {
    await navigator.clipboard.writeText(report.command);
    getElement("copy-command").textContent = "Copied";
  } catch {
    getElement("copy-command").textContent = "Press Ctrl+C";
  }
}

document.title = `${report.headline} - llama-parity`;
document.querySelector("header").className = report.verdict;
getElement("headline").append(report.headline);
getElement("diagnostics").append(...report.diagnostics.map((line) => createElement("p", {}, line)));
getElement("context").append(...report.context.map((line) => createElement("li", {}, line)));
getElement("command").append(report.command);
getElement("copy-command").onclick = copyCommand;
getElement("charts").hidden = checkpoints.length === 0 || binCount === 0;
if (!getElement("charts").hidden) initializeCharts();
