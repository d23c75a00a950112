//! All that the dashboard shows of a period for a fleet, a department, a tenant or a user, from one pass over the sums.

use std::io;
use std::ops::Range;

use itertools::Itertools;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::overview::{Breakdown, Largest};
use super::ranking::{Line, RankPage, Ranked, Ranking, add_amounts};
use super::series::{Series, Spending};
use super::{Dimension, Report, Scope, Sums};
use crate::ledger::{Amounts, Filter, LedgerError, Payer, RequestKey, Summary};
use crate::reporting::groups::{Groups, Sum};
use crate::reporting::output::Record;

/// How many models are compared, starting with those that used the most energy.
const MAX_MODELS: usize = 10;

/// What a drill-down ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    /// The departments and tenants directly under the filter's department, or those at the top.
    #[default]
    Department,
    Tenant,
    User,
    Model,
}

impl Level {
    /// The name under which a request is ranked, and whether that is of a department above its tenant.
    fn of<'a>(self, request: &RequestKey<'a>, filter: &Filter) -> (Option<&'a str>, bool) {
        match self {
            Self::Department if filter.department.as_deref() != Some(request.tenant) => {
                let below = request.parents.iter().take_while(|name| filter.department.as_deref() != Some(**name));
                below.last().map_or((Some(request.tenant), false), |name| (Some(name), true))
            }
            Self::Department | Self::Tenant => (Some(request.tenant), false),
            Self::User => (request.user, false),
            Self::Model => (request.model, false),
        }
    }
}

pub struct Drilldown {
    /// All but the ranking, as JSON.
    summary: Box<RawValue>,
    ranking: Ranking,
}

#[derive(Serialize)]
pub struct DrilldownPage<'a> {
    summary: &'a RawValue,
    ranking: Ranked,
}

#[derive(Serialize)]
struct Json<'a> {
    /// The ends of the period, where it has any.
    since: Option<Timestamp>,
    until: Option<Timestamp>,
    read_at: Timestamp,
    /// When the earliest ledger begins.
    in_service_since: Option<Timestamp>,
    time_zone: &'a str,
    totals: Record<'a>,
    /// The part of the totals that is from corrections, if there are any.
    corrections: Option<Record<'a>>,
    /// The departments above the filter's tenant or department at its last request, nearest first.
    parents: Vec<String>,
    has_departments: bool,
    series: Series,
    models: Breakdown<'a>,
    instances: Vec<Record<'a>>,
}

/// What one ledger adds.
#[derive(Default)]
struct InstanceSums {
    requests: Sums,
    metered: Sums,
}

/// Takes in the summaries beside the report by model.
struct Observer<'a> {
    filter: &'a Filter,
    level: Level,
    lines: Groups<Line>,
    series: Series,
    instances: Vec<InstanceSums>,
    corrections: Option<Amounts>,
    /// With the quarter hour in which they were seen.
    parents: Option<(Timestamp, Vec<String>)>,
    has_departments: bool,
}

impl Observer<'_> {
    fn add(&mut self, ledger: usize, quarter: Timestamp, summaries: &[Summary<'_>]) {
        let mut spending = Spending::default();
        for Summary { payer, currency, amounts, .. } in summaries {
            self.instances[ledger].metered.add(*amounts, currency);
            let Some(request) = payer.request() else {
                spending.add_overhead(*amounts);
                continue;
            };
            if !self.filter.matches(request) {
                continue;
            }
            spending.add_requests(*amounts);
            self.instances[ledger].requests.add(*amounts, currency);
            let is_corrected = matches!(payer, Payer::Correction(_));
            if is_corrected {
                *self.corrections.get_or_insert_default() += *amounts;
            }
            let (name, is_department) = self.level.of(request, self.filter);
            self.lines.add([name, Some(*currency)], |line| {
                line.amounts += *amounts;
                line.is_department |= is_department;
                line.is_corrected |= is_corrected;
            });
            self.note_parents(quarter, request);
        }
        self.series.add(quarter, spending);
    }

    fn note_parents(&mut self, quarter: Timestamp, request: &RequestKey<'_>) {
        self.has_departments |= !request.parents.is_empty();
        let subject = self.filter.tenant.as_deref().or(self.filter.department.as_deref());
        if subject.is_some() && self.parents.as_ref().is_none_or(|(seen, _)| *seen < quarter) {
            let lineage = [&request.tenant].into_iter().chain(&request.parents);
            let above = lineage.skip_while(|name| Some(**name) != subject).skip(1);
            self.parents = Some((quarter, above.map(ToString::to_string).collect()));
        }
    }
}

impl Drilldown {
    pub fn read(scope: &Scope, filter: &Filter, level: Level) -> Result<Self, LedgerError> {
        let (read_at, temporary) = (Timestamp::now(), LedgerError::Temporary);
        let served: Vec<_> = scope.sources.iter().map(|source| source.in_service()).flatten_ok().try_collect()?;
        let in_service_since = served.iter().map(|(first, _)| *first).min();
        let mut observer = Observer {
            filter,
            level,
            lines: Groups::default(),
            series: Series::new(charted_time(scope, in_service_since, read_at), scope.zone.clone()),
            instances: scope.sources.iter().map(|_| InstanceSums::default()).collect(),
            corrections: None,
            parents: None,
            has_departments: false,
        };
        let (mut report, rows) = Report::scan(
            scope,
            vec![Dimension::Model],
            |request| filter.matches(request),
            |ledger, quarter, summaries| observer.add(ledger, quarter, summaries),
        )?;
        let mut models = Groups::default();
        report.drain(rows, |_, key, sums| {
            models.add([key[0].as_deref()], |sum: &mut Sums| sum.merge(&sums));
            Ok(())
        })?;
        let models = Largest::of(models, MAX_MODELS).map_err(temporary)?;
        let names: Vec<_> = scope.sources.iter().map(|source| source.instance()).try_collect()?;
        let instances = names.iter().zip(&mut observer.instances).map(|(name, sums)| report.instance(name, sums));
        let summary = Json {
            since: scope.period.since,
            until: scope.period.until,
            read_at,
            in_service_since,
            time_zone: scope.zone.iana_name().unwrap_or("UTC"),
            totals: report.totals(),
            corrections: observer.corrections.map(|amounts| {
                let mut record = Record::default();
                add_amounts(&mut record, &amounts);
                record
            }),
            parents: observer.parents.map(|(_, names)| names).unwrap_or_default(),
            has_departments: observer.has_departments,
            series: observer.series,
            models: models.json(&report),
            instances: instances.collect(),
        };
        let summary = to_raw_value(&summary).map_err(io::Error::from).map_err(temporary)?;
        Ok(Self { summary, ranking: Ranking::new(observer.lines).map_err(temporary)? })
    }

    pub fn page(&self, page: &RankPage) -> Result<DrilldownPage<'_>, LedgerError> {
        Ok(DrilldownPage { summary: &self.summary, ranking: self.ranking.page(page).map_err(LedgerError::Temporary)? })
    }
}

/// The time that a period's chart covers. It ends by now, and starts at most a year before the ledgers do.
fn charted_time(scope: &Scope, in_service_since: Option<Timestamp>, now: Timestamp) -> Range<Timestamp> {
    let (first, end) = (in_service_since.unwrap_or(now), scope.period.until.map_or(now, |until| until.min(now)));
    let earliest = first.saturating_sub(jiff::SignedDuration::from_hours(366 * 24)).unwrap_or(first);
    scope.period.since.map_or(first, |since| since.max(earliest)).min(end)..end
}

impl Report {
    fn instance<'a>(&self, name: &'a str, InstanceSums { requests, metered }: &'a mut InstanceSums) -> Record<'a> {
        requests.metered = metered.amounts.usage.seconds;
        let mut record = Record::default();
        record.text("name", Some(name));
        self.add_fields(&mut record, requests, metered.currency());
        record.number("metered_seconds", metered.amounts.usage.seconds.decimal());
        record.number("metered_cost", metered.is_one_currency().then(|| metered.amounts.price.cost().decimal()));
        record
    }
}
