// Renders the store into the DOM.
import {
  capitalizeText, createButton, createElement, formatCount, formatNumber, formatPercent, getElement, patchChildren,
} from "./dom.js";
import { createPicture, getPageCount, getPagePath, getThumbnailPath, requestImages } from "./images.js";
import { getCurrentGroup, getCursorDocument, getUpcomingGroups, store } from "./store.js";

const VIEWS = [
  ["groups", "Groups", "G"],
  ["sample", "Random check", "R"],
  ["doubted", "Likely wrong", "W"],
  ["cuts", "Doubtful cuts", "D"],
  ["aside", "Set aside"],
];
const NUMBER_KEYS = "1234567890";
const THUMBNAILS_PER_CARD = 3;
const LOW_CONFIDENCE = 0.6;
const PREFETCH_PAGE_COUNT = 12;

const createParagraph = (...children) => createElement("p", {}, ...children);
const createMutedParagraph = (...children) => createElement("p", { class: "muted" }, ...children);

export function describeAction({ kind, count, label, old }) {
  const documents = formatCount(count ?? 0, "document");
  return {
    place: label ? `Filed ${documents} as “${label}”.` : `Set ${documents} aside.`,
    refile: `The run filed the rest: ${documents}.`,
    add: `Added “${label}”.`,
    rename: old ? `“${old}” is now “${label}”.` : `Renamed a class to “${label}”.`,
    join: "Joined two parts.",
    cut: "Cut a document in two.",
    keep: "Kept a cut as it was.",
  }[kind];
}

let previousContent;

export function renderPage({ focus = false } = {}) {
  const { state } = store;
  const offline = store.isOffline && "The server does not answer. Start fusekit review again, and this page goes on.";
  const failure = state?.failure && `The model has stopped, but you can still label. ${state.failure}`;
  const errorMessage = [store.errorMessage, offline, failure].filter(Boolean).join(" ");
  Object.assign(getElement("error"), { textContent: errorMessage, hidden: !errorMessage });
  if (!state) return;
  const tiles = getElement("tiles");
  const hadFocus = tiles.contains(document.activeElement);
  renderTotals(state);
  renderNavigation(state);
  renderModelStatus(state);
  renderFinishDialog(state);
  renderActionButtons(state);
  requestImages([...renderGroup(), ...renderUpcomingGroups()], scheduleRender);

  const content = store.isDocumentOpen ? getCursorDocument()?.id : getCurrentGroup();
  if (content !== previousContent && focus) for (const scroller of [getElement("main"), window]) scroller.scrollTo(0, 0);
  previousContent = content;
  if ((focus || hadFocus) && !document.querySelector("dialog[open]")) {
    const tile = !tiles.hidden && tiles.querySelector(".cursor");
    (tile || getElement("main")).focus({ preventScroll: !focus || !tile });
  }
}

let isRenderScheduled = false;

function scheduleRender() {
  if (isRenderScheduled) return;
  isRenderScheduled = true;
  requestAnimationFrame(() => {
    isRenderScheduled = false;
    renderPage();
  });
}

function renderTotals({ counts, last }) {
  const modelTotal = counts.filed ? `, ${formatNumber(counts.filed)} filed by a model` : "";
  getElement("totals").textContent = `${formatNumber(counts.decided)} of ${formatNumber(counts.total)} labelled by you${modelTotal}`;
  getElement("by-person").style.width = `${(100 * counts.decided) / counts.total}%`;
  getElement("by-model").style.width = `${(100 * counts.filed) / counts.total}%`;
  const message = store.pendingMessages.at(-1) ?? (last ? describeAction(last) : "Each decision is saved at once, and can be undone.");
  if (getElement("last").textContent !== message) getElement("last").textContent = message;
  getElement("undo").hidden = !last && !store.pendingMessages.length;
}

function renderNavigation({ counts, classes }) {
  const createRow = (command, value, isCurrent, text, key, count, title) =>
    createElement("button", { "data-command": command, "data-value": value, "aria-current": isCurrent, title },
      createElement("span", {}, text), createElement("small", {}, count), key && createElement("kbd", {}, key));
  const formatViewCount = (view) =>
    formatNumber(counts[view]) + (view === "sample" && counts.sample < counts.fewest ? `/${counts.fewest}` : "");
  const viewRows = VIEWS
    .filter(([view]) => counts[view] || view === store.view || !["cuts", "aside"].includes(view))
    .map(([view, text, key]) => createRow("showView", view, view === store.view, text, key, formatViewCount(view)));
  patchChildren(getElement("views"), viewRows);
  const classRows = classes.map(({ name, person, model }) => {
    const count = formatNumber(person) + (model ? ` + ${formatNumber(model)}` : "");
    return createRow("showClass", name, name === store.label, name, null, count, `${person} by you, ${model} by a model`);
  });
  const placeholder = createMutedParagraph("None yet. Name the first group to make one.");
  patchChildren(getElement("classes"), classRows.length ? classRows : [placeholder]);
  getElement("class-title").hidden = store.view !== "class";
  getElement("class-name").textContent = store.label;
}

function createQualitySummary({ quality, counts, is_probe: isProbe }) {
  if (isProbe) return [createParagraph("This kind of model is trained and scored when you finish. Until then, a quicker one guesses.")];
  if (!quality) {
    if (counts.drawn < counts.fewest) return [createParagraph(`It takes ${counts.fewest} documents to measure it.`)];
    if (!counts.to_check) return [createParagraph("It is measured once it has read your random check, and knows two classes.")];
    return [createParagraph(`To learn how good it is, label ${counts.to_check} more in the random check.`)];
  }
  const createMetric = ({ share: fraction, bounds }, caption) =>
    createParagraph(createElement("strong", {}, formatPercent(fraction)), ` ${caption}`,
      createElement("small", {}, `likely ${bounds.map(formatPercent).join(" to ")}`));
  return [
    createMetric(quality.accuracy, "of its guesses are right"),
    createMetric(quality.filed, "of new documents would be filed without asking"),
    createMutedParagraph(`From ${quality.count} random documents, each scored as if it had no label.`),
  ];
}

function renderModelStatus(state) {
  const { read, total } = state.counts;
  patchChildren(getElement("quality"), createQualitySummary(state));
  const progress = read ? `Reading: ${formatNumber(read)} of ${formatNumber(total)}` : "Starting to read…";
  getElement("reading").textContent = state.failure ? "" : read < total ? progress : state.behind ? "Learning…" : "Up to date.";
}

// Return the title, as a list of nodes, and the hint of a group.
function createGroupHeading({ kind, guess, documents }) {
  const count = formatCount(documents.length, "document");
  const hasMultiple = documents.length > 1;
  const isLowConfidence = guess?.confidence < LOW_CONFIDENCE;
  const guessElement = guess && createElement("strong", { class: isLowConfidence ? "low-confidence" : null }, guess.label);
  const guessTitle = [isLowConfidence ? "Weak guess: " : "Best guess: ", guessElement];
  const deselectHint = "Untick any that do not belong";
  const summary = hasMultiple ? `${count} that look alike` : "A document like no other here";
  return {
    alike: guess
      ? [guessTitle, hasMultiple ? `${summary}. ${deselectHint}.` : `${summary}.`]
      : [[summary], hasMultiple ? `${deselectHint}, then give the rest a class.` : "Give it a class."],
    sorted: [guessTitle, `${count} as a run sorted them. ${deselectHint}.`],
    filed: [["Filed by a model as ", guessElement], `The least sure come first. ${deselectHint}, then confirm.`],
    placed: [[store.view === "aside" ? "Set aside by you" : "Labelled by you"], "Tick any to give them another class."],
    unread: [["Not read yet"], "Groups appear as the pile is read. Meanwhile, you can tick documents and give them a class."],
    failed: [["Cannot be read"], "These stay where they are. Mend them, and start the review again."],
    drawn: [["Which class is this?"], "Drawn at random to measure the model, so its guess is not shown."],
    doubted: [[`Labelled “${getCursorDocument().label}”, but looks like `, guessElement], "By a model that left this document out."],
    cut: hasMultiple
      ? [["Does the second page go on from the first?"], "The stack was cut between them."]
      : [["Does a new document start on the second page?"], "The stack was not cut between them."],
  }[kind];
}

// Render the current group, and return the paths of the images that it displays.
function renderGroup() {
  const [group, tiles, { isDocumentOpen }] = [getCurrentGroup(), getElement("tiles"), store];
  getElement("group").hidden = !group;
  getElement("empty").hidden = Boolean(group) || !store.groups;
  if (!group) {
    patchChildren(tiles, []);
    patchChildren(getElement("empty"), createEmptyState());
    return [];
  }
  const [title, hint] = createGroupHeading(group);
  const { documents } = group;
  const cursorDocument = getCursorDocument();
  const isCut = group.kind === "cut";
  const isSelectable = documents.length > 1 && !isCut;
  patchChildren(getElement("title"), [createElement("span", {}, ...title)]);
  const suffix = isSelectable ? ` (${group.cursor + 1} of ${documents.length}). A class is for this one alone.` : `. ${hint}`;
  getElement("hint").textContent = isDocumentOpen && !isCut ? cursorDocument.name + suffix : hint;
  patchChildren(getElement("tools"), [
    ...(isDocumentOpen && isSelectable ? [createButton("←", "moveCursorLeft"), createButton("→", "moveCursorRight")] : []),
    !isDocumentOpen && isSelectable && createButton("All or none", "toggleSelectAll", { key: "A" }),
    createButton(isDocumentOpen ? "Close" : "Open", "toggleDocument", { key: "O" }),
    store.groupIndex > 0 && createButton("Back", "showPreviousGroup", { key: "P" }),
    getUpcomingGroups().length && group.kind !== "drawn" && createButton("Skip", "showNextGroup", { key: "N" }),
  ]);
  tiles.hidden = isDocumentOpen || isCut;
  getElement("pages").hidden = !tiles.hidden;
  const thumbnailPaths = documents.map(getThumbnailPath);
  if (isDocumentOpen) return [...renderDocumentPages((isCut ? documents : [cursorDocument]).flatMap(listPages)), ...thumbnailPaths];
  if (isCut) return [...renderDocumentPages(group.pages.map(([index, page]) => [documents[index], page])), ...thumbnailPaths];
  tiles.classList.toggle("large", documents.length <= 4);
  tiles.classList.toggle("has-selection", documents.some((doc) => group.selectedIds.has(doc.id)));
  patchChildren(tiles, documents.map((doc, index) => createTile(group, doc, index)));
  return thumbnailPaths;
}

function createTile(group, doc, index) {
  const pageCount = getPageCount(doc);
  const note = doc.error ?? doc.reason;
  const attributes = {
    class: index === group.cursor ? "tile cursor" : "tile",
    role: "checkbox",
    "aria-checked": group.selectedIds.has(doc.id),
    "aria-label": doc.name,
    tabindex: index === group.cursor ? 0 : -1,
    title: [doc.name, note].filter(Boolean).join("\n"),
    "data-command": "toggleSelection",
    "data-value": index,
  };
  return createElement("div", attributes,
    createPicture(getThumbnailPath(doc)),
    createElement("span", { class: "checkmark" }),
    createElement("button", { class: "open", tabindex: -1, "data-command": "toggleDocument", "data-value": index }, "Open"),
    createElement("span", { class: "count" }, pageCount > 1 && `${pageCount} pages`),
    createElement("p", { class: "clipped" }, doc.name.split("/").at(-1)),
    note && createElement("p", { class: "note clipped" }, note));
}

const listPages = (doc) => Array.from({ length: getPageCount(doc) ?? 1 }, (_, index) => [doc, index + 1]);

// Render [document, page number] pairs. Return the image paths near the viewport, so that the others load lazily.
function renderDocumentPages(pages) {
  const container = getElement("pages");
  const isCut = getCurrentGroup().kind === "cut";
  const createFigure = ([doc, page]) => {
    const text = createElement("span", { class: "clipped" }, isCut ? `${doc.name}: page ${page}` : `Page ${page} of ${pages.length}`);
    const cutButton = doc.is_filed && page > 1 && !isCut && createButton("Cut before this page", "cutDocument", { value: page });
    const caption = pages.length > 1 && createElement("figcaption", {}, text, cutButton);
    return createElement("figure", {}, caption, createPicture(getPagePath(doc, page), `Page ${page} of ${doc.name}`));
  };
  container.classList.toggle("multipage", pages.length > 1);
  patchChildren(container, pages.map(createFigure));
  const firstVisible = Math.max(0, [...container.children].findIndex((figure) => figure.getBoundingClientRect().bottom > 0));
  return pages.slice(firstVisible, firstVisible + PREFETCH_PAGE_COUNT).map(([doc, page]) => getPagePath(doc, page));
}
addEventListener("scroll", () => store.isDocumentOpen && scheduleRender(), true);

// Render a card for every upcoming group, and return the paths of the images to prefetch.
function renderUpcomingGroups() {
  const groups = getUpcomingGroups();
  const createCard = ({ guess, documents, kind }, index) =>
    createElement("button", { class: "card", "data-command": "showNextGroup", "data-value": index + 1 },
      createElement("span", {}, ...documents.slice(0, THUMBNAILS_PER_CARD).map((doc) => createPicture(getThumbnailPath(doc)))),
      createElement("span", {},
        createElement("span", { class: "clipped" }, guess?.label ?? documents[0].label ?? (kind === "unread" ? "Not read yet" : "No guess")),
        createElement("small", {}, documents.length)));
  getElement("next").hidden = store.isDocumentOpen || !groups.length;
  if (store.isDocumentOpen) return groups.slice(0, 2).map(({ documents }) => getPagePath(documents[0], 1));
  patchChildren(getElement("cards"), groups.map(createCard));
  const cardDocuments = groups.flatMap(({ documents }) => documents.slice(0, THUMBNAILS_PER_CARD));
  return [...(groups[0]?.documents ?? []), ...cardDocuments].map(getThumbnailPath);
}

function createEmptyState() {
  if (store.pendingMessages.length) return [createMutedParagraph("Saving…")];
  const allLabelled = ["Every document has a label.", "Finishing saves a run, which can sort the next pile."];
  const [title, text] = {
    groups: allLabelled,
    sample: allLabelled,
    doubted: ["No label looks wrong.", "Each of yours is checked by a model that left it out."],
    cuts: ["No cut is in doubt.", "To cut any filed document, open it."],
    aside: ["Nothing is set aside.", "Documents that fit no class, or cannot be read, are listed here."],
    class: ["This class has no documents yet.", ""],
  }[store.view];
  const finishButton = title === allLabelled[0] && createButton("Finish…", "showFinishDialog", { primary: true });
  return [createElement("h2", {}, title), createMutedParagraph(text), finishButton];
}

function renderActionButtons({ classes }) {
  const [group, container] = [getCurrentGroup(), getElement("choices")];
  if (!group) return patchChildren(container, []);
  const createConfirmButton = (text) => createButton(text, "confirmGuess", { key: "Enter", primary: true });
  if (group.kind === "cut") {
    const [change, keep] = group.documents.length > 1 ? ["Join them", "Keep them apart"] : ["Cut there", "Keep it whole"];
    return patchChildren(container, [createConfirmButton(change), createButton(keep, "keepDecision", { key: "K" })]);
  }
  const count = store.isDocumentOpen ? 1 : group.documents.filter((doc) => group.selectedIds.has(doc.id)).length || 1;
  const numberedClasses = classes.slice(0, NUMBER_KEYS.length);
  const promptText = classes.length > numberedClasses.length ? "Other class…" : "New class…";
  patchChildren(container, [
    group.guess && createConfirmButton(`File ${count} as ${group.guess.label}`),
    !classes.length && createConfirmButton(`Name a class for ${count === 1 ? "this one" : `these ${count}`}…`),
    group.kind === "doubted" && createButton("Keep my label", "keepDecision", { key: "K" }),
    ...numberedClasses.map(({ name }, index) => createButton(name, "assignLabel", { value: name, key: NUMBER_KEYS[index] })),
    classes.length && createButton(promptText, "promptForLabel", { key: "C" }),
    createButton("Set aside", "excludeDocuments", { key: "S" }),
  ]);
}

function renderFinishDialog(state) {
  const isStarted = getElement("finishing").dataset.started === "true";
  const { step, result, error } = state.finishing;
  getElement("finish").firstChild.textContent = step ? "Finishing… " : "Finish… ";
  const unlabelledCount = formatCount(state.counts.total - state.counts.decided, "document");
  let title = "Finish";
  let paragraphs = [
    createParagraph(`A run ${state.counts.decided ? "is trained on your labels and saved. It then " : ""}files the other ${unlabelledCount} into ${state.to}, and leaves the ones that it is unsure of in “unsure”.`),
    createParagraph(state.move ? `The filed documents are removed from ${state.pile}.` : "The pile stays as it is."),
  ];
  if (step) {
    title = "Finishing…";
    paragraphs = [createParagraph(`${step}…`), createMutedParagraph("This goes on if you close the page.")];
  } else if (isStarted && result) {
    title = "Finished";
    paragraphs = [
      createParagraph(`The run filed ${formatCount(result.filed, "document")} into ${state.to}, and was unsure of ${formatNumber(result.unsure)}.`),
      result.filed && createParagraph("To check them, open each class. The least sure come first."),
      result.warning && createParagraph(result.warning),
      result.failed && createParagraph(`${formatCount(result.failed, "document")} could not be read, and stayed in the pile.`),
      createParagraph(`The run is ${result.run}. You can go on labelling and finish again, or stop the server with Ctrl+C.`),
    ];
  } else if (isStarted && error) {
    title = "Could not finish";
    paragraphs = [createParagraph(capitalizeText(error)), createMutedParagraph("Your labels are safe.")];
  }
  getElement("finishing-title").textContent = title;
  patchChildren(getElement("finishing-text"), paragraphs);
  getElement("start").hidden = title !== "Finish";
}
